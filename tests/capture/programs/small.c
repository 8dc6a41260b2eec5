/* The smallest programs of their kinds. A macro picks one. */
#if defined SESSION
#include <mpi.h>
int main(void)
{
    MPI_Session session;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, &session);
    MPI_Group world;
    MPI_Comm comm;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
    MPI_Comm_create_from_group(world, "small", MPI_INFO_NULL, MPI_ERRORS_RETURN, &comm);
    MPI_Allreduce(MPI_IN_PLACE, &(int){1}, 1, MPI_INT, MPI_SUM, comm);
    MPI_Comm_free(&comm);
    MPI_Group_free(&world);
    return MPI_Session_finalize(&session);
}

#elif defined STUBBED
int MPI_Init(int *, char ***), MPI_Finalize(void);
int main(void) { return MPI_Init(0, 0) || MPI_Finalize(); }

#elif defined OPTIONAL
int MPI_Init(int *, char ***) __attribute__((weak)), MPI_Finalize(void) __attribute__((weak));
int main(void) { return !MPI_Init || MPI_Init(0, 0) || MPI_Finalize(); }

#elif defined LINKED
void entry(void);
int main(void) { return entry(), 0; }

#elif defined WRAPPER
#include <unistd.h>
int main(int count, char **words) { return execvp(words[1], words + 1); }

#else
int main(void)
{
#pragma omp parallel num_threads(2)
    for (volatile int i = 0; i < 10000000;) i++;
}
#endif
