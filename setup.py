from setuptools import setup

setup(
    cffi_modules=["src/cgdev/_hwloc_build.py:builder", "src/cgdev/_linux_build.py:builder"],
    # cffi's modules use only the stable ABI, so one wheel serves every Python from 3.9 on.
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
