! Two stages in Fortran: rank 0 prepares blocks, and rank 1 takes twice as long to finish them.
program relay
  use mpi
  implicit none
  integer :: rank, step, error
  double precision :: block(512) = 0

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  do step = 1, 60
    if (rank == 0) then
      call work(1d-3)
      call MPI_Ssend(block, size(block), MPI_DOUBLE_PRECISION, 1, 0, MPI_COMM_WORLD, error)
    else
      call MPI_Recv(block, size(block), MPI_DOUBLE_PRECISION, 0, 0, MPI_COMM_WORLD, &
                    MPI_STATUS_IGNORE, error)
      call work(2d-3)
    end if
  end do
  call MPI_Finalize(error)

contains

  subroutine work(seconds)
    double precision, intent(in) :: seconds
    double precision :: deadline
    deadline = MPI_Wtime() + seconds
    do while (MPI_Wtime() < deadline)
    end do
  end subroutine
end program
