option(INGOT_LIBFUZZER "Link the fuzz targets with libFuzzer (needs clang)" OFF)
if(INGOT_LIBFUZZER)
  target_compile_options(ingot_core PUBLIC -fsanitize=fuzzer-no-link)
  # The vector kernels parse nothing, and would take most of the build's time. The C ones stand in for them.
  file(GLOB_RECURSE tiers ${PROJECT_SOURCE_DIR}/src/*/kernels_*.c)
  list(FILTER tiers EXCLUDE REGEX "_c\\.c$")
  set_property(SOURCE ${tiers} TARGET_DIRECTORY ingot_core PROPERTY HEADER_FILE_ONLY ON)
  foreach(file ${tiers})
    get_filename_component(table ${file} NAME_WE)
    target_link_options(ingot_core INTERFACE LINKER:--defsym=${table}=kernels_c,--defsym=quant_${table}=quant_kernels_c)
  endforeach()
  # Tracing the comparisons in these would slow every input that reaches a model, and guide nothing.
  file(GLOB arithmetic ${PROJECT_SOURCE_DIR}/src/backend/cpu/*.c ${PROJECT_SOURCE_DIR}/src/quant/*.c)
  set_property(SOURCE ${arithmetic} TARGET_DIRECTORY ingot_core APPEND PROPERTY COMPILE_OPTIONS
               -fno-sanitize-coverage=trace-cmp)
endif()

file(GLOB target_sources CONFIGURE_DEPENDS *.c)
list(FILTER target_sources EXCLUDE REGEX "/main_[a-z]*\\.c$")
add_library(fuzz_targets OBJECT ${target_sources})
target_link_libraries(fuzz_targets PUBLIC ingot_core)
target_compile_definitions(fuzz_targets PUBLIC FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_link_options(fuzz_targets PUBLIC LINKER:--wrap=file_map,--wrap=file_unmap,--wrap=teacher_plan_hash
                    LINKER:--wrap=curl_easy_setopt,--wrap=curl_easy_getinfo,--wrap=curl_easy_perform
                    LINKER:--wrap=usleep,--wrap=system_reserve_file)

if(INGOT_LIBFUZZER)
  add_executable(fuzzer main_libfuzzer.c)
  target_link_libraries(fuzzer PRIVATE fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()

add_executable(fuzz_replay main_replay.c)
target_link_libraries(fuzz_replay PRIVATE fuzz_targets)
add_dependencies(unit_tests fuzz_replay)

# Each target, and the number of mutants that take it about a second under ASan.
foreach(pair folder:200 gguf:400 grammar:400 hub:150 message:3000 parts:100 request:600 shard:200 state:500
             teacher:400 template:4000 tokenizer:800)
  string(REPLACE ":" ";" pair ${pair})
  list(GET pair 0 target)
  file(GLOB seeds CONFIGURE_DEPENDS seeds/${target}/*)
  add_test(NAME fuzz_${target} COMMAND fuzz_replay ${pair} ${seeds})
  set_tests_properties(fuzz_${target} PROPERTIES TIMEOUT 300)
endforeach()
