verbena_folder(doctor SOURCES device.c host.c program.c report.c USES config host IN_COMMAND)
target_link_libraries(vb_doctor PUBLIC ${CMAKE_DL_LIBS})
