quern_test(convert USES hub)
