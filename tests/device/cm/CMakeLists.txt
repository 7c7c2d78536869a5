verbena_unit_test(cm_exchange SOURCES test_exchange.c USES cm)

foreach(program shell churn blocking)
  verbena_test_program(cm_${program} SOURCES ${program}.c PACKAGES librdmacm libibverbs)
endforeach()
