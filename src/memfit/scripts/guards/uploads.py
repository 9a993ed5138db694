"""Nothing is created, changed or deleted on the Hugging Face hub. Only what is known to read gets through."""

import errno
import functools
import re
from collections.abc import Callable
from typing import Any

from memfit.core.patches import around, replace
from memfit.scripts.guards.trackers import Inert
from memfit.scripts.imports import when_imported

_READS = re.compile(
    r"(download|fetch|get|inspect|list|parse|read|resolve|search|verify)_(?!or_).*|.*_(download|exists|info)"
    r"|auth_check|run_as_future|whoami"
)
_READING_POSTS = re.compile(r".*/(paths-info(/.*)?|validate-yaml)")
_HUB_PATHS = re.compile(r".*(/api/|\.git/).*")


def install(withhold: Callable[[str], None]) -> None:
    def skip(name: str, *args: Any, **kwargs: Any) -> Any:
        repo_id = kwargs.get("repo_id") or next((value for value in args if isinstance(value, str)), "")
        withhold(f"the hub's {name} for {repo_id}".removesuffix(" for "))
        return _Reply(repo_id)

    @when_imported("huggingface_hub.hf_api")
    def guard_methods(module: Any) -> None:
        for name in dir(module.HfApi):
            if not (name.startswith("_") or _READS.fullmatch(name)) and callable(getattr(module.HfApi, name)):
                replace(module.HfApi, module, **{name: functools.partial(skip, name)})

    @when_imported("huggingface_hub.utils._http")
    def guard_requests(module: Any) -> None:
        @around(module, "hf_request_event_hook")
        def check(original: Any, request: Any) -> Any:
            """For the client's other modules, its private methods, and a script that uses its session."""
            if _writes(request.method, request.url.path):
                withhold(action := f"the hub's {request.method} {request.url.path}")
                raise PermissionError(errno.EACCES, f"memfit withholds {action}")
            return original(request)


def _writes(method: str, path: str) -> bool:
    if method == "POST":  # Outside the hub's own paths, it asks a model for an answer or renews a token.
        return bool(_HUB_PATHS.fullmatch(path)) and not _READING_POSTS.fullmatch(path)
    return method not in ("GET", "HEAD", "OPTIONS") or "/xet-write-token" in path


class _Reply(Inert):
    def __init__(self, repo_id: str) -> None:
        super().__init__()
        self.repo_id = repo_id
