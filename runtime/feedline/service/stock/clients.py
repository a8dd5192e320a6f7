"""The launcher's calls to TensorFlow's dispatcher and workers. A reader's are in `feedline.tfdata.stock`."""

from collections.abc import Iterable

from google.protobuf.message import Message

from feedline.errors import FeedlineError
from feedline.service.stock import stock_pb2 as stock
from feedline.tfdata import protocol
from feedline.wire.rpc import Client, Response

_CALL_SECONDS = 3.0


class StockClient(Client):
    service: str
    cheapest_method: str

    def answers(self) -> bool:
        """These servers have no health service."""
        try:
            self._ask(self.cheapest_method, stock.Nothing(), stock.Nothing)
        except FeedlineError:
            return False
        return True

    def _ask(self, method: str, request: Message, response: type[Response]) -> Response:
        return self.call(f"/{self.service}/{method}", request, response, _CALL_SECONDS)


class StockWorker(StockClient):
    role = "worker"
    service = protocol.WORKER_NAME
    cheapest_method = "GetWorkerTasks"


class StockDispatcher(StockClient):
    role = "dispatcher"
    service = protocol.DISPATCHER_NAME
    cheapest_method = "GetVersion"

    def workers(self) -> list[str]:
        """Every address that has ever registered, whether or not a worker is still there."""
        return [worker.address for worker in self._ask("GetWorkers", stock.Nothing(), stock.Workers).workers]

    def open_tasks(self, worker: str) -> dict[int, bool]:
        """Whether each is a coordinated read. Asking puts the worker back into those that have dropped it."""
        answer = self._ask("WorkerHeartbeat", stock.Heartbeat(worker_address=worker), stock.OpenTasks)
        return {task.id: task.HasField("num_consumers") for task in answer.tasks}

    def finish_tasks(self, worker: str, tasks: Iterable[int]) -> None:
        finished = [stock.Progress.Task(id=task, completed=True) for task in tasks]
        self._ask("WorkerUpdate", stock.Progress(worker_address=worker, tasks=finished), stock.Nothing)
