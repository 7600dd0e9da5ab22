# Holds Patches against a convolution written out in Float64, and reports in the suite's JSON lines.
using Patches

function report(status, detail)
    text = replace(replace(detail, r"[\\\"]" => "'"), r"\s+" => " ")
    println("""{"name": "conv", "status": "$status", "device": "cpu", "detail": "$text"}""")
end

image = reshape(Float32.(sin.(1:12*10*3)), 12, 10, 3)
filters = reshape(Float32.(cos.((1:3*3*3*4) .^ 2)), 3, 3, 3, 4)
expected = [sum(Float64.(image[i:i+2, j:j+2, :]) .* filters[:, :, :, k]) for i in 1:10, j in 1:8, k in 1:4]
try
    error = maximum(abs.(convolve(image, filters) - expected)) / maximum(abs.(expected))
    report(error < 1e-3 ? "pass" : "fail", "On Julia $VERSION the relative error is $(round(error, sigdigits=1)).")
catch problem
    report("fail", "On Julia $VERSION: " * sprint(showerror, problem))
end
