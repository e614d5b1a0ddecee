# The examples of extending Tessera, on real ranks, with what each must print.
function(tessera_example_test program ranks expected)
  add_test(NAME example.${program}.${ranks}
           COMMAND ${PROJECT_SOURCE_DIR}/scripts/launch ${ranks} $<TARGET_FILE:${program}>)
  set_tests_properties(example.${program}.${ranks} PROPERTIES PROCESSORS ${ranks} TIMEOUT 600
                       PASS_REGULAR_EXPRESSION "${expected}\n$")
endfunction()

foreach(ranks IN ITEMS 1 3)
  tessera_example_test(custom_op ${ranks} "the mean is 4000, from 0 collectives in the op")
endforeach()
tessera_example_test(custom_mode 2
  "pow receives 4 bytes.*backward: .*the loss is 25, and its slopes add up to 20")
# A rank lacks 192 rows: 512 floats each, or 512 bytes and a scale.
tessera_example_test(int8_weight 4
  "393216 bytes as f32, and 99072 as int8\nlinear takes 99072 bytes, and is off by 0\\.[0-9]%")
