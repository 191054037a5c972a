quern_room(reference USES plan)
