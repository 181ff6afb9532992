"""`python run_program.py PAGE` runs the program on standard input as `__main__`, with top-level `await` allowed."""

import ast
import asyncio
import inspect
import sys
from types import ModuleType

if __name__ == "__main__":
    code = compile(sys.stdin.read(), sys.argv[1], "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    sys.path[0] = ""
    runner, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    if inspect.iscoroutine(awaited := eval(code, vars(sys.modules["__main__"]))):
        asyncio.run(awaited)
