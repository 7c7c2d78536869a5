file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
verbena_folder(inspect SOURCES ${sources} USES util wire PACKAGES libpcap libarchive zlib libibverbs
               IN_COMMAND)

# The page's style sheet becomes one string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page.css)
file(READ report/page.css css)
string(REGEX REPLACE "\n *" " " css "${css}")
file(CONFIGURE OUTPUT page.css.h CONTENT "#define PAGE_CSS \"@css@\"\n" @ONLY)
target_include_directories(vb_inspect PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
