# One long step makes a source, while the compiler works through the probe's.
OBJECTS = table.o $(patsubst %,%.o,buffer callers calls holds launches log markers modules \
	process pthreads sampler signals threads)

built.so: $(OBJECTS)
	cc -shared $(OBJECTS) -o $@
table.c:
	./step $(TURNS) $@
table.o: table.c
	cc -c table.c -o $@
%.o: $(SOURCES)/%.c
	cc -O2 -fPIC -c $< -o $@
