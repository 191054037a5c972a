quern_room(plan USES quant)
