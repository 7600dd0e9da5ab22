// x / (1 + |x|) as a torch operator, for the CPU and the GPU.
#include <ATen/core/Tensor.h>
#include <Python.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

__host__ __device__ float softsign(float x) { return x / (1 + fabsf(x)); }

__global__ void softsign_kernel(float* values, int64_t count) {
    int64_t at = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at < count) values[at] = softsign(values[at]);
}

at::Tensor apply(const at::Tensor& input) {
    at::Tensor result = input.clone(at::MemoryFormat::Contiguous);
    float* values = result.data_ptr<float>();
    if (result.is_cuda()) {
        c10::cuda::CUDAGuard guard(result.device());
        softsign_kernel<<<result.numel() / 256 + 1, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(values, result.numel());
        C10_CUDA_KERNEL_LAUNCH_CHECK();
    } else {
        for (int64_t at = 0; at < result.numel(); at++) values[at] = softsign(values[at]);
    }
    return result;
}

TORCH_LIBRARY(softsign, library) { library.def("apply", &apply); }

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "softsign", nullptr, -1};
PyMODINIT_FUNC PyInit_softsign() { return PyModule_Create(&module); }
