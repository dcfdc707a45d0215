from setuptools import setup

setup(cffi_modules=["src/cgdev/_hwloc_build.py:builder", "src/cgdev/_linux_build.py:builder"])
