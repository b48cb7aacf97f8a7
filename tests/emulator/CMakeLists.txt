cmake_minimum_required(VERSION 3.20)
project(ptx_emulator CXX)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(cuda SHARED ${sources})
set_target_properties(cuda PROPERTIES SOVERSION 1 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(cuda PRIVATE cxx_std_20)
target_include_directories(cuda PRIVATE src)
# PTX's integers wrap, and its floats round once for each instruction, in the mode that the instruction names.
target_compile_options(cuda PRIVATE -fwrapv -ffp-contract=off -frounding-math -fno-math-errno -fno-trapping-math)
target_compile_options(cuda PRIVATE -O2 -march=native -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)
target_precompile_headers(cuda PRIVATE <algorithm> <array> <cmath> <deque> <functional> <map> <memory> <optional>
                          <span> <string> <unordered_map> <vector>)
