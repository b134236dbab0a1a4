"""On PYTHONPATH, this fails the first start of Ray and of Serve, as a busy machine does, and makes
a request for the prompt "crash ..." raise an error that quotes it."""

import sys
from importlib.machinery import SourceFileLoader


def fail_once(owner, name, error):
    function = getattr(owner, name)

    def failing(*arguments, **options):
        setattr(owner, name, function)
        function(*arguments, **options)
        raise error

    setattr(owner, name, failing)


def crash(endpoint):
    complete = endpoint.complete

    async def crashing(self, body, *arguments, **options):
        if body.prompt.startswith("crash"):
            raise KeyError(body.prompt)
        return await complete(self, body, *arguments, **options)

    endpoint.complete = crashing


def execute(loader, module, execute=SourceFileLoader.exec_module):
    execute(loader, module)
    if module.__name__ == "draftloop.serve.endpoint":
        crash(module.Endpoint)
    if module.__name__ == "draftloop.serve.app" and "serve" in sys.argv:
        node = sys.modules["ray._private.node"].Node
        fail_once(node, "start_ray_processes", Exception("The current node timed out."))
        fail_once(module.serve, "start", TimeoutError("HTTP proxies not available after 60s."))


SourceFileLoader.exec_module = execute
