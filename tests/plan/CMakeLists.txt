quern_test(plan USES plan)
