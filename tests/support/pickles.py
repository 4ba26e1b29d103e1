"""A pickle that shows whether it was run."""

import os


class MakesFolder:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)
