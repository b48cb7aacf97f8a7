cmake_minimum_required(VERSION 3.20)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
project(kvplug_arm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
# The standard headers take most of the time, and so are read once.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
add_subdirectory(../.. kvplug)

add_executable(host host.cpp)
target_include_directories(host PRIVATE ../../plugins)
target_link_libraries(host PRIVATE ${CMAKE_DL_LIBS})
