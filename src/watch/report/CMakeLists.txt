file(GLOB sources CONFIGURE_DEPENDS *.c)
verbena_folder(report SOURCES ${sources} USES collector findings journal util
               PACKAGES libdw libelf jansson IN_COMMAND)
# For its demangler. The file comes with GCC, where libstdc++.so would need g++.
target_link_libraries(vb_report PUBLIC -l:libstdc++.so.6)

# The shipped suppressions become a list of characters.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS shipped.supp)
file(READ shipped.supp bytes HEX)
string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
file(CONFIGURE OUTPUT shipped.h CONTENT "#define SHIPPED_SUPPRESSIONS @bytes@\n" @ONLY)
target_include_directories(vb_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
