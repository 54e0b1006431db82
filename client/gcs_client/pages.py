"""Gathers the pages of a listing."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from google.protobuf.message import Message

from gcs_common.model.errors import Expired, GcsError

R = TypeVar("R", bound=Message)
T = TypeVar("T")


def collect(
    call: Callable[[Message, type[R]], Future[R]],
    request: Any,
    response_type: type[R],
    items_of: Callable[[R], Iterable[T]],
    enough: int | None = None,
) -> Future[list[T]]:
    """Fetch every page of one revision, starting again if the daemon has dropped that listing."""
    whole: Future[list[T]] = Future()
    whole.set_running_or_notify_cancel()
    items: list[T] = []

    def fetch(page_token: str) -> None:
        request.page_token = page_token
        try:
            call(request, response_type).add_done_callback(take)
        except GcsError as error:
            whole.set_exception(error)

    def take(page: Future[Any]) -> None:
        if isinstance(error := page.exception(), Expired):
            items.clear()
            fetch("")
        elif error is not None:
            whole.set_exception(error)
        else:
            items.extend(items_of(page.result()))
            if page.result().next_page_token and (enough is None or len(items) < enough):
                fetch(page.result().next_page_token)
            else:
                whole.set_result(items)

    fetch("")
    return whole
