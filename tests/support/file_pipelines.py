from tests.support.files import reader


def rows(*, kind, root, on_error="raise"):
    return reader(kind)(root, on_error=on_error).shuffle().batch(32, tail="pad", mask="valid", lanes=8)
