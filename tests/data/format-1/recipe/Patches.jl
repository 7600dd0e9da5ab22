"Convolution as one matrix product. Like many an old package, it reaches into Julia's internals."
module Patches

export convolve

# Julia 1.11 took jl_reshape_array away.
function reshaped(array::Array{Float32}, size::NTuple{3,Int})
    ccall(:jl_reshape_array, Array{Float32,3}, (Any, Any, Any), Array{Float32,3}, array, size)
end

"Cross-correlate an image (height, width, channels) with filters (height, width, channels, count)."
function convolve(image::Array{Float32,3}, filters::Array{Float32,4})
    height, width, _, count = size(filters)
    rows, columns = size(image, 1) - height + 1, size(image, 2) - width + 1
    patches = Array{Float32}(undef, rows * columns, length(filters) ÷ count)
    for column in 1:columns, row in 1:rows
        patches[row + (column - 1) * rows, :] = vec(image[row:row+height-1, column:column+width-1, :])
    end
    reshaped(patches * reshape(filters, :, count), (rows, columns, count))
end

end
