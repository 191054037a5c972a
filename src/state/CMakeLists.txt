quern_room(state USES plan)
