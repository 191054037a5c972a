quern_room(cluster USES plan PRIVATE ${CMAKE_DL_LIBS})
