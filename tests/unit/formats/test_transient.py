import errno
import http.client
import socket
import ssl
import urllib.error

import aiohttp
import botocore.exceptions as boto
import pytest
import requests
from fsspec.exceptions import FSTimeoutError
from s3fs.errors import translate_boto_error

import feedline as fl
from feedline.pipeline.transient import is_transient


def from_s3(code, status):
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(boto.ClientError(answer, "GetObject"))


def caused(error, cause):
    error.__cause__ = cause
    return error


def answers(status):
    response = requests.Response()
    response.status_code = status
    return [
        aiohttp.ClientResponseError(None, (), status=status),
        requests.HTTPError(response=response),
        urllib.error.HTTPError("url", status, "", None, None),
        from_s3("SomethingNew", status),
    ]


def test_a_failure_of_the_network_or_the_server_is_transient():
    errors = [
        *answers(503),
        *answers(429),
        from_s3("InternalError", 500),
        from_s3("RequestTimeout", 400),
        FSTimeoutError(),
        OSError(errno.ESTALE, "stale"),
        OSError(errno.EMFILE, "too many open files"),
        boto.EndpointConnectionError(endpoint_url="url"),
        boto.IncompleteReadError(actual_bytes=1, expected_bytes=2),
        aiohttp.ClientPayloadError(),
        aiohttp.ServerDisconnectedError(),
        requests.ConnectionError(),
        requests.exceptions.ChunkedEncodingError(),
        http.client.IncompleteRead(b""),
        urllib.error.URLError(socket.gaierror(socket.EAI_AGAIN, "later")),
        caused(FileNotFoundError("url"), aiohttp.ServerDisconnectedError()),
    ]
    assert [error for error in errors if not is_transient(error)] == []


@pytest.mark.parametrize("status", [403, 404])
def test_what_would_fail_again_is_not(status):
    circular = ValueError()
    errors = [
        *answers(status),
        from_s3("NoSuchKey", 404),
        OSError("image file is truncated"),
        FileNotFoundError(errno.ENOENT, "gone"),
        urllib.error.URLError(socket.gaierror(socket.EAI_NONAME, "unknown")),
        caused(aiohttp.ClientConnectionError(), ssl.SSLCertVerificationError()),
        caused(circular, circular),
    ]
    assert [error for error in errors if is_transient(error)] == []


def test_a_lost_connection_in_other_words_is_not_skipped():
    def download(record):
        try:
            raise ConnectionResetError
        except OSError:
            raise RuntimeError("could not download")  # noqa: B904

    with pytest.raises(fl.PipelineError, match="could not download"):
        list(fl.Loader(fl.stream([0], lambda _: [1]).map(download, on_error="skip")))
