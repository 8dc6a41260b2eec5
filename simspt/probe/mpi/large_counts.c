/* The `_c` functions of MPI 4 differ from the others only in the type of their counts. */
#define LARGE_COUNTS
#include "collectives.c"
#include "files.c"
#include "neighbours.c"
#include "point_to_point.c"
#include "windows.c"
