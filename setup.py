"""Builds the operator library against the installed Paddle. See docs/install.md."""

import setuptools

from builder import find_paddle

# Each has a release for Python 3.9. NumPy comes with Paddle.
DEPENDENCIES = ["safetensors>=0.6.1", "ml_dtypes>=0.5"]

requirement = find_paddle.make_importable()
if requirement is None:
    # Metadata and source archives need no Paddle. For a build, builder/backend.py supplies one.
    setuptools.setup(install_requires=[find_paddle.DEFAULT_REQUIREMENT, *DEPENDENCIES])
else:
    from builder.extension import BuildLibrary, library

    setuptools.setup(
        install_requires=[requirement, *DEPENDENCIES],
        ext_modules=[library()],
        cmdclass={"build_ext": BuildLibrary},
    )
