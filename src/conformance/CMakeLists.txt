quern_room(conformance USES plan reference)
