! The same ring as ring.c. BINDING is 1 for mpif.h, 2 for use mpi and 3 for use mpi_f08.
#if BINDING == 3
#define REQUEST type(MPI_Request)
#else
#define REQUEST integer
#endif

module binding
#if BINDING == 1
  include 'mpif.h'
#elif BINDING == 2
  use mpi
#else
  use mpi_f08
#endif
end module

subroutine pass_on(out, in, rank, size, lap)
  use binding
  double precision :: out(100), in(100)
  integer :: rank, size, lap, error
  REQUEST :: pending
  call MPI_Irecv(in, 100, MPI_DOUBLE_PRECISION, mod(rank + size - 1, size), lap, &
                 MPI_COMM_WORLD, pending, error)
  call MPI_Send(out, 10 * lap, MPI_DOUBLE_PRECISION, mod(rank + 1, size), lap, &
                MPI_COMM_WORLD, error)
  call MPI_Wait(pending, MPI_STATUS_IGNORE, error)
end subroutine

program ring
  use binding
  double precision :: out(100) = 1, in(100), total(2)
  integer :: rank, size, lap, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, size, error)
  do lap = 1, 5
    call pass_on(out, in, rank, size, lap)
    call MPI_Allreduce(in, total, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  end do
  call MPI_Bcast(total, 1, MPI_DOUBLE_PRECISION, 1, MPI_COMM_WORLD, error)
  call MPI_Finalize(error)
end program
