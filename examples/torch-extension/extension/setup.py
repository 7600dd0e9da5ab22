from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="softsign",
    version="1.0",
    ext_modules=[CUDAExtension("softsign", ["softsign.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
