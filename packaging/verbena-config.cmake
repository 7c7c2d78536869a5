# Defines verbena::wire and verbena::iser.
include("${CMAKE_CURRENT_LIST_DIR}/verbena-targets.cmake")
