! The compiler inlines all of this into the program.
module sleeping
  use iso_c_binding
  interface
    integer(c_int) function usleep(microseconds) bind(c)
      import
      integer(c_int), value :: microseconds
    end function
  end interface
contains
  subroutine doze()
    if (usleep(30000) /= 0) stop 1
  end subroutine
end module

program named
  use mpi
  use sleeping
  call MPI_Init(ierror)
  call doze()
  call MPI_Finalize(ierror)
end program
