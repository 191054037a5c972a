quern_test(state USES state)
