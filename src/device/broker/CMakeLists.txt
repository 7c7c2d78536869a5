verbena_folder(broker_protocol SOURCES acks.c holder.c packet.c protocol.c scope.c USES host util wire)
verbena_folder(broker SOURCES client.c launch.c USES broker_protocol engine host verbs)
target_link_libraries(vb_broker PUBLIC ${CMAKE_DL_LIBS})

verbena_folder(broker_router SOURCES daemon/router.c USES broker_protocol)
add_executable(verbena-broker daemon/final_acks.c daemon/main.c daemon/port.c)
verbena_strict(verbena-broker)
verbena_uses(verbena-broker USES broker_router ipv4_id)
set_target_properties(verbena-broker PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                      ${VERBENA_PRIVATE_BUILD_DIR})
install(TARGETS verbena-broker DESTINATION ${VERBENA_PRIVATE_DIR})
