"""Read a script's source: compile its training loops so that they report to memfit, and see what lies ahead."""

from types import CodeType


def compile_script(source: str | bytes, file_name: str) -> CodeType:
    return compile(source, file_name, "exec", dont_inherit=True)
