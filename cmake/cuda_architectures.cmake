# Which GPU architectures to compile for. Each one takes minutes, so a build takes only those of its own cards.

# All of them. sm_90a has wgmma, and runs only on sm_90. The driver compiles sm_90's PTX for the cards that are
# not named. sm_120 takes CUDA 12.8.
function(cuda_all_architectures out toolkit_version)
  set(architectures 80-real 86-real 89-real 90a-real 90-virtual)
  if(toolkit_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 120-real)
  endif()
  set(${out} ${architectures} PARENT_SCOPE)
endfunction()

# The compute capabilities of this machine's cards that the module can run on, such as 8.6.
function(cuda_find_cards out)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  RESULT_VARIABLE status OUTPUT_VARIABLE answer ERROR_VARIABLE answer TIMEOUT 60)
  set(cards "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${answer}")
    list(FILTER cards EXCLUDE REGEX "^[0-7]\\.")
  endif()
  string(STRIP "${answer}" answer)
  if(answer AND NOT cards)
    message(WARNING "Found no GPU of compute capability 8.0 or more. nvidia-smi says: ${answer}")
  endif()
  set(${out} "${cards}" PARENT_SCOPE)
endfunction()

# Of all the architectures, the ones whose code these cards would run.
function(cuda_architectures_for out toolkit_version cards)
  cuda_all_architectures(known ${toolkit_version})
  list(FILTER known INCLUDE REGEX "-real$")
  set(architectures "")
  foreach(card ${cards})
    string(REPLACE "." "" card ${card})
    math(EXPR generation "${card} / 10 * 10")
    set(choice 90-virtual)
    foreach(candidate ${known}) # machine code also runs on later cards of its generation
      string(REGEX MATCH "^[0-9]+" capability ${candidate})
      if(capability GREATER_EQUAL generation AND capability LESS_EQUAL card)
        set(choice ${candidate})
      endif()
    endforeach()
    list(APPEND architectures ${choice})
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${out} ${architectures} PARENT_SCOPE)
endfunction()
