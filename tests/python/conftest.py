"""CTest passes the build folder and the device in WICK_BUILD and WICK_DEVICE."""

import pytest
import wick


def pytest_sessionstart():
    try:
        wick.Model({"input": [1], "layers": []})
    except wick.Error as error:
        if "no usable GPU" not in str(error) and "has no CUDA" not in str(error):
            raise
        pytest.exit(f"skipped: {error}", returncode=77)
