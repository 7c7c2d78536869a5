# The manual pages are made from the reference pages of docs/.
find_program(LOWDOWN lowdown)
if(NOT LOWDOWN)
  install(CODE [[message(NOTICE "No manual pages: lowdown is missing ('make deps' installs it)")]])
  return()
endif()

set(docs ${PROJECT_SOURCE_DIR}/docs)
file(GLOB commands CONFIGURE_DEPENDS ${docs}/commands/*.md)
file(GLOB libraries CONFIGURE_DEPENDS ${docs}/libraries/*.md)
set(converter ${CMAKE_CURRENT_SOURCE_DIR}/convert)

foreach(source IN LISTS commands libraries)
  get_filename_component(name ${source} NAME_WE)
  set(section 1)
  if(source IN_LIST libraries)
    set(name lib${name})
    set(section 3)
  elseif(NOT name STREQUAL verbena)
    set(name verbena-${name})
  endif()

  set(page ${CMAKE_CURRENT_BINARY_DIR}/man${section}/${name}.${section})
  add_custom_command(OUTPUT ${page} DEPENDS ${source} ${converter} ${converter}.awk VERBATIM
                     COMMAND ${converter} ${LOWDOWN} ${PROJECT_VERSION} ${source} ${page})
  install(FILES ${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
  list(APPEND pages ${page})
endforeach()
add_custom_target(manual ALL DEPENDS ${pages})
