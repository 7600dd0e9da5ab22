// Does the check that ENVBUILD_CHECK names, and reports it as one JSON line.
#include <cuda_runtime.h>
#include <cudnn.h>
#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

constexpr int SIDE = 12, WINDOW = 3, OUT = SIDE - WINDOW + 1;
static const std::string check = getenv("ENVBUILD_CHECK") ? getenv("ENVBUILD_CHECK") : "two-ranks";

static void report(bool good, const char* device, const std::string& detail, const std::string& data = "{}") {
    printf("{\"name\": \"%s\", \"status\": \"%s\", \"device\": %s, \"detail\": \"%s\", \"data\": %s}\n", check.c_str(),
           good ? "pass" : "fail", device, detail.c_str(), data.c_str());
    fflush(stdout);
}

static void give_up(const char* why) {
    report(false, "null", why);
    exit(1);
}
static void must(cudaError_t status) { if (status) give_up(cudaGetErrorString(status)); }
static void must(cudnnStatus_t status) { if (status) give_up(cudnnGetErrorString(status)); }

__global__ void ripple(float* values, float phase) { values[threadIdx.x] = sinf(threadIdx.x + phase); }

static float* rippled(int count, float phase) {
    float* values;
    must(cudaMalloc(&values, count * sizeof(float)));
    ripple<<<1, count>>>(values, phase);
    must(cudaGetLastError());
    return values;
}

static void versions() {
    int cuda = 0, cudnn = cudnnGetVersion();
    must(cudaRuntimeGetVersion(&cuda));
    char data[200];
    snprintf(data, sizeof data, "{\"framework\": \"%s\", \"cuda\": \"%d.%d\", \"cudnn\": \"%d.%d.%d\"}", RELEASE,
             cuda / 1000, cuda % 1000 / 10, cudnn / 10000, cudnn % 10000 / 100, cudnn % 100);
    report(true, "null", "", data);
}

static void gpu_visible() {
    int count = 0;
    must(cudaGetDeviceCount(&count));
    for (int gpu = 0; gpu < count; gpu++) {
        float value = 0;
        must(cudaSetDevice(gpu));
        must(cudaMemcpy(&value, rippled(1, 1), sizeof value, cudaMemcpyDeviceToHost));
        if (!(std::fabs(value - std::sin(1.0)) < 1e-3)) give_up("A kernel gave a wrong result.");
    }
    report(count > 0, "\"gpu\"", "Ran a kernel on " + std::to_string(count) + " GPU(s).");
}

// cuDNN convolves this rank's image with the filter that all ranks share.
static std::vector<float> convolved(int rank) {
    int count = 0;
    must(cudaGetDeviceCount(&count));
    must(cudaSetDevice(rank % count));
    cudnnHandle_t cudnn;
    cudnnTensorDescriptor_t in, out;
    cudnnFilterDescriptor_t filter;
    cudnnConvolutionDescriptor_t conv;
    must(cudnnCreate(&cudnn));
    must(cudnnCreateTensorDescriptor(&in));
    must(cudnnCreateTensorDescriptor(&out));
    must(cudnnCreateFilterDescriptor(&filter));
    must(cudnnCreateConvolutionDescriptor(&conv));
    must(cudnnSetTensor4dDescriptor(in, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, SIDE, SIDE));
    must(cudnnSetTensor4dDescriptor(out, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, OUT, OUT));
    must(cudnnSetFilter4dDescriptor(filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, 1, 1, WINDOW, WINDOW));
    must(cudnnSetConvolution2dDescriptor(conv, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    must(cudnnSetConvolutionMathType(conv, CUDNN_FMA_MATH));  // no TF32
    float one = 1, zero = 0, *result = rippled(OUT * OUT, 0);
    must(cudnnConvolutionForward(cudnn, &one, in, rippled(SIDE * SIDE, rank), filter, rippled(WINDOW * WINDOW, 0.5), conv,
                                 CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, nullptr, 0, &zero, out, result));
    std::vector<float> copy(OUT * OUT);
    must(cudaMemcpy(copy.data(), result, copy.size() * sizeof(float), cudaMemcpyDeviceToHost));
    return copy;
}

static void conv(int rank, int ranks) {
    std::vector<float> sum = convolved(rank);
    MPI_Allreduce(MPI_IN_PLACE, sum.data(), sum.size(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    int wrong = 0;
    for (int at = 0; at < OUT * OUT; at++) {
        double expected = 0;
        for (int each = 0; each < ranks; each++)
            for (int tap = 0; tap < WINDOW * WINDOW; tap++)
                expected += std::sin((at / OUT + tap / WINDOW) * SIDE + at % OUT + tap % WINDOW + each) * std::sin(tap + 0.5);
        wrong += !(std::fabs(sum[at] - expected) < 1e-3);
    }
    if (rank == 0) report(!wrong, "\"gpu\"", std::to_string(wrong) + " of the ranks' summed results are wrong.");
}

static void two_ranks(int rank, int ranks) {
    int sum = rank + 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    std::string detail = std::to_string(ranks) + " ranks started, and 1 + 2 came to " + std::to_string(sum) + ".";
    if (rank == 0) report(ranks == 2 && sum == 3, "null", detail);
}

int main(int count, char** words) {
    if (check == "versions") return versions(), 0;
    if (check == "gpu-visible") return gpu_visible(), 0;
    int rank, ranks;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    (check == "conv" ? conv : two_ranks)(rank, ranks);
    MPI_Finalize();
}
