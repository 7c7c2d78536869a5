# Programs on plain verbs. They link nothing of Verbena, so they also run on the kernel's devices.
add_library(vb_rig STATIC rig/cm.c rig/control.c rig/end.c rig/objects.c rig/wait.c)
verbena_uses(vb_rig PACKAGES libibverbs librdmacm)
target_include_directories(vb_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests)
# SETUP() overrides its own defaults.
target_compile_options(vb_rig PUBLIC $<$<C_COMPILER_ID:Clang>:-Wno-initializer-overrides>)

file(GLOB suite CONFIGURE_DEPENDS conformance/*.c)
verbena_test_program(verbs_conformance SOURCES ${suite} USES rig PACKAGES cmocka)

verbena_test_program(verbs_stress SOURCES stress.c stress_moving.c USES rig)
verbena_test_program(verbs_sleepers SOURCES sleepers.c USES rig)

foreach(name accommodations engines forking events flusher limits mistakes peers scale stream target transfer
             writers)
  verbena_test_program(verbs_${name} SOURCES ${name}.c USES rig)
endforeach()
