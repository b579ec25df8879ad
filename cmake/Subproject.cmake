# What Rondo's own files need in another project's build. None of it reaches that project.

# With no build type, kernels would be compiled without optimisation.
add_compile_options($<$<CONFIG:>:-O3>)
add_compile_definitions($<$<CONFIG:>:NDEBUG>)
# cmake/exports.map.in decides what is exported, and cannot bring back what the compiler has hidden.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fvisibility=default>
                    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fvisibility=default>)
