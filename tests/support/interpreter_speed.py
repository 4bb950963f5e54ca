"""Triton's interpreter patches the whole language again for every call of a device function. Once a launch will do."""

import triton.language as tl
from triton.runtime import interpreter


def install():
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        languages = function.__globals__.get("tl") is tl, function.__globals__.get("core") is tl.core
        if languages not in patched:
            patched.add(languages)
            return patch(function)

    def fresh_launch(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch
