# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where opkiln is installed>
cmake_minimum_required(VERSION 3.25)
project(opkiln_example LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(opkiln REQUIRED)

add_executable(tour tour.cpp)
target_link_libraries(tour PRIVATE opkiln::opkiln)

add_executable(train_digits train_digits.cpp)
target_link_libraries(train_digits PRIVATE opkiln::opkiln)

add_executable(stream stream.cpp)
target_link_libraries(stream PRIVATE opkiln::opkiln)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE opkiln::opkiln)

# This one reaches the operators only through a TorchScript file.
add_executable(run_script run_script.cpp)
target_link_libraries(run_script PRIVATE opkiln::opkiln)
