quern_test(conformance USES conformance cpu)
