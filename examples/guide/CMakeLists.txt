# The programs of docs/guide. They use nothing of Verbena's.
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(guide_${name} ${source})
  verbena_strict(guide_${name})
  verbena_uses(guide_${name} PACKAGES librdmacm libibverbs)
  set_target_properties(guide_${name} PROPERTIES OUTPUT_NAME ${name})
endforeach()
