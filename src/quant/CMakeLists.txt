quern_room(quant USES base)
target_compile_options(quern_quant PRIVATE -O3)
