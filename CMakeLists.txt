cmake_minimum_required(VERSION 3.20)
project(ingot VERSION 0.1.0 LANGUAGES C)

option(INGOT_WERROR "Treat warnings as errors" OFF)
option(INGOT_TESTS "Build the unit tests" OFF)
set(INGOT_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A multiply and an add fuse only where the source says so: results must not depend on the compiler's mood.
set(c_options -Wall -Wextra -Wshadow -Wvla -ffp-contract=off -fno-math-errno)
if(INGOT_WERROR)
  list(APPEND c_options -Werror)
endif()
if(INGOT_SANITIZE)
  list(APPEND c_options -O1 -fsanitize=${INGOT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${INGOT_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
add_compile_definitions(_GNU_SOURCE _DARWIN_C_SOURCE INGOT_VERSION="${PROJECT_VERSION}")

set(origin $ORIGIN)
if(APPLE)
  include(cmake/macos.cmake)
endif()

find_package(Threads REQUIRED)
find_package(Iconv REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET libcurl libmicrohttpd jansson>=2.13 libcrypto libpcre2-8
                  libutf8proc libpng libjpeg zlib inih)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(api|cli|.*/module)/[^/]*$")

# A file's suffix names its instruction set. Only such files get vector flags, so the binary is portable.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avxvnni ${flags_avx2} -mavxvnni)
  set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(flags_avx512vnni ${flags_avx512} -mavx512vnni)
  set(flags_amx ${flags_avx512vnni} -mamx-tile -mamx-int8)
  set(flags_avx512bf16 ${flags_avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(flags_dotprod -march=armv8.2-a+dotprod)
  set(flags_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
foreach(isa avx2 avxvnni avx512 avx512vnni avx512bf16 amx dotprod i8mm)
  set(files ${library_sources})
  list(FILTER files INCLUDE REGEX "_${isa}\\.c$")
  if(flags_${isa})
    set_source_files_properties(${files} PROPERTIES COMPILE_OPTIONS "${flags_${isa}}")
  else()
    list(FILTER library_sources EXCLUDE REGEX "_${isa}\\.c$")
  endif()
endforeach()

# These leave their vectors to the compiler. OpenMP's simd directives need no library.
file(GLOB span_sources src/backend/arrays/spans_*.c)
set_property(SOURCE ${span_sources} APPEND PROPERTY COMPILE_OPTIONS -O3 -fopenmp-simd -fno-trapping-math)

include(cmake/page.cmake)
add_library(ingot_core STATIC ${library_sources})
target_include_directories(ingot_core PUBLIC src include)
target_link_libraries(ingot_core PUBLIC PkgConfig::DEPS Threads::Threads Iconv::Iconv m ${CMAKE_DL_LIBS})

# Everything is linked with its final RUNPATH. CMake would otherwise pad it with empty entries, to rewrite it when
# installing, and the loader takes an empty entry for the working folder.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
include(cmake/cuda.cmake)
include(cmake/vulkan.cmake)
include(cmake/mpi.cmake)

file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.c)
add_library(api_objects OBJECT ${api_sources})
set_target_properties(api_objects PROPERTIES C_VISIBILITY_PRESET default)
target_link_libraries(api_objects PUBLIC ingot_core)

# Each src/cli/cmd_NAME.c defines NAME_command; commands.inc lists them for main.c.
file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
set(command_list "")
foreach(file ${cli_sources})
  if(file MATCHES "/cmd_([a-z]+)\\.c$")
    string(APPEND command_list "COMMAND(${CMAKE_MATCH_1})\n")
  endif()
endforeach()
file(CONFIGURE OUTPUT generated/commands.inc CONTENT "${command_list}")
add_library(cli_objects OBJECT ${cli_sources})
target_include_directories(cli_objects PRIVATE ${CMAKE_BINARY_DIR}/generated)
target_link_libraries(cli_objects PUBLIC ingot_core PkgConfig::EDIT)

# Links the program and the library into `folder`. dlopen() finds the optional modules along their RUNPATHs.
function(link_products suffix folder program_runpath library_runpath)
  add_executable(ingot${suffix})
  target_link_libraries(ingot${suffix} PRIVATE cli_objects)
  set_target_properties(ingot${suffix} PROPERTIES OUTPUT_NAME ingot RUNTIME_OUTPUT_DIRECTORY ${folder}
                                                  INSTALL_RPATH ${program_runpath})
  # The soname changes with the minor version until 1.0, because the structs in ingot.h may.
  add_library(libingot${suffix} SHARED)
  target_link_libraries(libingot${suffix} PRIVATE api_objects)
  set_target_properties(libingot${suffix} PROPERTIES OUTPUT_NAME ingot LIBRARY_OUTPUT_DIRECTORY ${folder}
                        INSTALL_RPATH ${library_runpath} VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  if(NOT APPLE) # nodelete, because the library's SIGBUS handler must outlive dlclose()
    target_link_options(libingot${suffix} PRIVATE LINKER:--as-needed LINKER:-z,nodelete)
  endif()
endfunction()

link_products("" ${CMAKE_BINARY_DIR} ${origin} ${origin})
link_products(_installed ${CMAKE_BINARY_DIR}/installed ${origin}/../lib/ingot ${origin}/ingot)

# All that is installed, without the tests.
add_custom_target(program ALL DEPENDS ingot libingot ingot_installed libingot_installed)
include(cmake/install.cmake)
include(cmake/wheel.cmake)

if(INGOT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
