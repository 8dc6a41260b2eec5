/* Sweeps cross a grid of ranks from one corner and then back, a few planes at a time. */
#include "study_mpi.h"

PIECE void sweep(double us) { work("sweep", us); }
PIECE void source(double us) { work("source", us); }

PIECE void inflow(char *face, int bytes, int from) {
    MPI_Recv(face, bytes, MPI_BYTE, from, 0, WORLD, MPI_STATUS_IGNORE);
}

PIECE void outflow(char *face, int bytes, int to) { MPI_Send(face, bytes, MPI_BYTE, to, 0, WORLD); }

static int neighbour(const int *shape, int axis, int direction) {
    int place[2] = {rank / shape[1], rank % shape[1]};
    place[axis] += direction;
    return place[axis] < 0 || place[axis] >= shape[axis] ? -1 : place[0] * shape[1] + place[1];
}

int main(int argc, char **argv) {
    start(&argc, &argv);
    int steps = option("steps", 20), planes = option("planes", 4), bytes = option("bytes", 2048);
    double plane = option("sweep", 700), update = option("source", 1000);
    int shape[2] = {0, 0}, peer;
    MPI_Dims_create(ranks, 2, shape);
    char *face = buffer(bytes);
    for (int step = 0; step < steps; step++) {
        for (int direction = 1; direction >= -1; direction -= 2)
            for (int k = 0; k < planes; k++) {
                for (int axis = 0; axis < 2; axis++)
                    if ((peer = neighbour(shape, axis, -direction)) >= 0) inflow(face, bytes, peer);
                sweep(plane);
                for (int axis = 0; axis < 2; axis++)
                    if ((peer = neighbour(shape, axis, direction)) >= 0) outflow(face, bytes, peer);
            }
        source(update);
    }
    return finish();
}
