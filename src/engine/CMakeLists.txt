quern_room(engine USES models state text cpu reference)
