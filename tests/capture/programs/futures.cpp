// A wait for a future, and then a wait in the kernel that ends in a sleep.
#include <future>
#include <poll.h>
#include <simspt.h>
#include <unistd.h>

__attribute__((noinline)) static int doze(int ms) { return usleep(1000 * ms) + 1; }
__attribute__((noinline)) static int tidy(int ms) { return usleep(1000 * ms) + 2; }

int main()
{
    std::promise<void> asked, answered;
    std::thread helper([&] {
        asked.get_future().wait();
        doze(300);
        simspt_point("answer");
        answered.set_value();
    });
    asked.set_value();
    answered.get_future().wait();
    simspt_point("use");
    poll(nullptr, 0, 100);
    tidy(20);
    helper.join();
}
