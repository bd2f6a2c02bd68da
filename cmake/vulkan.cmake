# The Vulkan module, libingot-vulkan.so. It takes glslc and Vulkan's headers, from $VULKAN_SDK or the system, and links
# to no Vulkan library. -DINGOT_VULKAN=ON or OFF decides; otherwise it is built if both are there.
add_custom_target(shaders) # the generated files that the module includes
if(DEFINED INGOT_VULKAN AND NOT INGOT_VULKAN)
  return()
endif()

# Another SDK is searched anew.
if(IS_DIRECTORY "$ENV{VULKAN_SDK}" AND NOT "$ENV{VULKAN_SDK}" STREQUAL "${INGOT_VULKAN_SDK}")
  set(INGOT_VULKAN_SDK "$ENV{VULKAN_SDK}" CACHE PATH "Where glslc and Vulkan's headers are looked for first" FORCE)
  unset(GLSLC CACHE)
  unset(VULKAN_HEADERS CACHE)
endif()
find_program(GLSLC glslc HINTS ${INGOT_VULKAN_SDK} PATH_SUFFIXES bin)
find_path(VULKAN_HEADERS vulkan/vulkan_core.h HINTS ${INGOT_VULKAN_SDK} PATH_SUFFIXES include)
if(GLSLC AND VULKAN_HEADERS)
  file(STRINGS ${VULKAN_HEADERS}/vulkan/vulkan_core.h vulkan_has
       REGEX "^#define VK_KHR_(portability_enumeration|cooperative_matrix) 1")
endif()
if(NOT vulkan_has MATCHES portability_enumeration)
  if(INGOT_VULKAN)
    message(FATAL_ERROR "The Vulkan module takes glslc and Vulkan's headers of 1.3.208 or newer.")
  endif()
  return()
endif()

set(shader_folder ${CMAKE_SOURCE_DIR}/src/backend/vulkan/shaders)
file(GLOB shader_includes CONFIGURE_DEPENDS ${shader_folder}/*.glsl ${shader_folder}/*.h)
file(GLOB vulkan_sources CONFIGURE_DEPENDS src/backend/vulkan/module/*.c)
add_library(ingot-vulkan MODULE ${vulkan_sources})
add_dependencies(ingot-vulkan shaders)
target_include_directories(ingot-vulkan SYSTEM PRIVATE ${VULKAN_HEADERS} ${CMAKE_BINARY_DIR}/generated)
target_link_libraries(ingot-vulkan PRIVATE ingot_core)
if(NOT APPLE)
  target_link_options(ingot-vulkan PRIVATE LINKER:--as-needed LINKER:--no-undefined)
endif()

# Compiles a shader to SPIR-V as a C initializer, for SHADER_<NAME>. The remaining arguments are glslc's. Drivers
# optimize once the specialization constants are known, so glslc does not.
function(embed_shader name source)
  set(words ${CMAKE_BINARY_DIR}/generated/shader_${name}.inc)
  add_custom_command(OUTPUT ${words} DEPENDS ${shader_folder}/${source} ${shader_includes} ${GLSLC}
                     COMMAND ${GLSLC} --target-env=vulkan1.2 -mfmt=c ${ARGN} ${shader_folder}/${source} -o ${words})
  target_sources(shaders PRIVATE ${words})
  string(TOUPPER ${name} upper)
  set(shader_arrays "${shader_arrays}static const uint32_t ${name}_words[] =\n#include \"${words}\"\n;\n" PARENT_SCOPE)
  set(shader_rows "${shader_rows}[SHADER_${upper}] = {${name}_words, sizeof ${name}_words},\n" PARENT_SCOPE)
endfunction()

foreach(name attend delta finish heads latent lists map merge norm panels restore route sample vectors)
  embed_shader(${name} ${name}.comp)
endforeach()

execute_process(COMMAND ${GLSLC} --target-env=vulkan1.2 ${shader_folder}/tiles.comp -o -
                RESULT_VARIABLE glslc_lacks_matrices OUTPUT_QUIET ERROR_QUIET)
if(vulkan_has MATCHES cooperative_matrix AND NOT glslc_lacks_matrices)
  embed_shader(cooperative_panels panels.comp -DCOOPERATIVE)
  embed_shader(cooperative_tiles tiles.comp)
  target_compile_definitions(ingot-vulkan PRIVATE INGOT_COOPERATIVE)
else()
  message(STATUS "Building the Vulkan module without cooperative matrices: glslc or the headers are too old.")
endif()
file(CONFIGURE OUTPUT generated/vulkan_shaders.inc
     CONTENT "${shader_arrays}static const spirv shaders[] = {\n${shader_rows}};\n")
