verbena_folder(doctor SOURCES connection.c device.c host.c program.c report.c USES config host
               PACKAGES libibverbs librdmacm IN_COMMAND)
target_link_libraries(vb_doctor PUBLIC ${CMAKE_DL_LIBS})
